"""A simulated GPU or NPU. These modules import torch, so they load only after the job has."""
