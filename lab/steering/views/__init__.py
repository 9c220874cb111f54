"""What does a direction stand for? `lab.view` reads it through the logit lens and along the tokens of chats."""
