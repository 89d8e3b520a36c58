"""Records the kernels of an unchanged function, and replays them on several streams."""
