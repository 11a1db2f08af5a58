"""Carries Adam's state from one trainer's checkpoint to another's, through the rules of the weights."""
