"""`stoker deploy`: from a model's name to an endpoint on RunPod."""
