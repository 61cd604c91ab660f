"""Generated from protos/ by `just stubs`."""
