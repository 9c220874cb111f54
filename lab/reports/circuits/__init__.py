"""The reports and heat maps of patching, of direct logit attribution and of attention patterns."""
