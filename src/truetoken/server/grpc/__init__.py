"""The gRPC server. Its one service, caikit's, is in `api/caikit`."""
