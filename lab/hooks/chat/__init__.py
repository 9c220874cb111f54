"""Chats as the model reads them: templates, tokens and named spans."""
