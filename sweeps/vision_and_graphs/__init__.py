"""Models from torchvision, timm and torch_geometric, which run in an environment of their own."""
