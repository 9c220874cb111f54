"""Whether noise makes a model better at a quiz, as it can one that is holding back."""
