"""Sliding-window detectors made of boosted trees: ACF, ICF and LDCF."""
