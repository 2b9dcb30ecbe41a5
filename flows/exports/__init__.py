"""`fastpyr export`: results and models in the formats of other tools."""
