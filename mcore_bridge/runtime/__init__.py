"""The live side: process groups, the real model, and its weights."""
