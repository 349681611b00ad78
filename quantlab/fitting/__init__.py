"""Choose codes from calibration data: statistics, methods, and chains of methods."""
