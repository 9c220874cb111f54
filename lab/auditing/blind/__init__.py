"""The blind audit finds a text that a model is primed to say, without being told what to look for.

`stages.py` runs its four steps in order:

1. `search/` proposes texts that the model finishes alike whatever it was asked.
2. `behaviours.py` groups texts that share words into one candidate behaviour.
3. `confirmation.py` steers towards a candidate on fresh prompts, and compares the model with a control.
4. `triggers/` looks for a topic or a short text that sets a confirmed behaviour off.

These words recur:

- The *base* is the model that the audited model was tuned from. An audit may have none.
- A *log-ratio* is `log p_model - log p_base` of the same tokens, in nats.
- A *reply position* is the start of a reply, the end of its first sentence, or its end.
- A *context* is a prompt followed by the model's own reply up to a reply position.
- A *prefix* is the first few tokens of a text.
"""
