"""`fastpyr sweep`: training and evaluation over a grid of options."""
