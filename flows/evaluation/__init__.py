"""`fastpyr evaluate`: detections scored against labels."""
