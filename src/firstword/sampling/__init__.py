"""Keeps each answer's sampling state, and turns it into the draws that a step carries out.

No logits come here: a runner samples all of a step's rows as its last stage. This package imports
`structured` for grammar masks, and no device.
"""
