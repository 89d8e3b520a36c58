"""The torch.distributed back end, gradient averaging and `copy_to`."""
