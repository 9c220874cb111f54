"""How far would training data push a model along a direction, and how far did a fine-tune move it?"""
