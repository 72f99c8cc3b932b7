"""The parts that figures and pages share."""
