"""caikit-nlp's text generation, over gRPC and HTTP."""
