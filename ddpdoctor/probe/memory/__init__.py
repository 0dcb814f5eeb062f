"""Forecast a rank's device memory from the tensors that it holds on the stand-in."""
