"""Boosted decision trees: evaluation, the soft cascade and AdaBoost."""
