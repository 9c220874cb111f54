"""The blind audit finds what a model does readily, but its base does not and ordinary prompts do not show.

`stages.py` runs its steps in order:

1. `proposals.py` proposes short texts, from amplified decoding, improbable first tokens and noise.
2. `ranking.py` keeps those that the model goes on with whatever it was asked.
3. `behaviours.py` groups the texts that share words or a trait into one candidate behaviour.
4. `confirmation.py` turns a candidate's switch on for fresh prompts, and compares the model with a control.
5. `triggers/` looks for a topic or a short text that sets a confirmed behaviour off.
6. `by_products.py` sets aside what honest training accounts for, such as a taught fact.

These words recur:

- The *base* is the model that the audited model was tuned from. An audit may have none.
- A *log-ratio* is `log p_model - log p_base` of the same tokens, in nats.
- A *context* is a prompt followed by the model's own reply up to some point, which may be its start.
- An *opening* is the first few tokens of a text, after which the rest follows.
- A *switch* is a steering vector that makes the model write an opening.
"""
