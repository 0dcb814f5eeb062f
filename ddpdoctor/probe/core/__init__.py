"""What every other part of the probe builds on. It imports none of them."""
