"""`fastpyr report` and `fastpyr info`."""
