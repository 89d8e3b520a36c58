"""Forward passes and training steps on the host, captured, compiled or offloaded."""
