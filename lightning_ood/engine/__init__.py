"""The passes over data that fit, calibrate and evaluate a suite on a model, with torch alone."""
