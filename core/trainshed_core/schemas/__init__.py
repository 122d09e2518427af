"""What the HTTP API sends and takes. The client imports these, so they stay light."""
