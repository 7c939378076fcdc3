"""CLIP, cut into a trunk that all experts share and a top that each adapts."""
