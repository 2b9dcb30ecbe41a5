"""`fastpyr context-study`: accuracy as a function of the field of view."""
