"""What the sharded loaders have given to the script. `script/` records it, and the engines ask about it."""
