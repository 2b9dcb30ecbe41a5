"""`fastpyr scaling`: the power law, measured on a collection."""
