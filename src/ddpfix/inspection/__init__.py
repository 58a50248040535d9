"""Reads a model's object references and bytecode, and changes nothing in the model."""
