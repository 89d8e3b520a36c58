"""Tasks, streams, devices, copies and tracing."""
