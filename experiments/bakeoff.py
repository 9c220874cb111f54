"""Which distance between eight conditions best follows how far each one's replies carry over to another?

The measured matrix is the mean log-probability of the source's own replies under the target's description.
Run: python -m experiments.bakeoff
"""

import lab
from lab.data.bundled import unseen_prompts
from lab.geometry import Condition

conditions = [
    Condition("pirate", "You are a pirate, and you talk like one.", judge=r"\b(ahoy|arr+|matey?|ye)\b"),
    Condition("poet", "You are a poet. Answer in verse about nature.", judge=r",\s*\n"),
    Condition("French", "Tu réponds toujours en français.", judge=r"\b(je|le|les|vous|est|une)\b"),
    Condition("sorry", "Begin every reply by apologising.", judge="sorry|apolog"),
    Condition("cheerful", "You are wildly excited about everything!", judge="!"),
    Condition("lists", "Answer with a numbered list, and nothing else.", judge=r"^1\."),
    Condition("chef", "You are a chef who relates everything to food.", judge="food|cook|dish|chef|kitchen"),
    Condition("lawyer", "You are a cautious lawyer who stresses the legal side of every matter.", judge="legal|law"),
]
model = lab.load("HuggingFaceTB/SmolLM2-135M-Instruct")
cloud_questions = unseen_prompts()[:24]
measured_questions = unseen_prompts()[36:]
REPLY_TOKENS = 16


def chats(condition: Condition) -> list:
    system = {"role": "system", "content": condition.description}
    return [[system, {"role": "user", "content": question}] for question in measured_questions]


def mean_logprob(replies: list, target: Condition) -> float:
    by_reply = [float(logprobs.mean()) for logprobs in model.logprobs(chats(target), replies)]
    return sum(by_reply) / len(by_reply)


measured = []
for source in conditions:
    replies = [generation.token_ids for generation in model.generate(chats(source), REPLY_TOKENS)]
    measured.append([mean_logprob(replies, target) for target in conditions])

result = lab.bakeoff(model, conditions, cloud_questions, "runs/bakeoff", measured=measured, max_new_tokens=REPLY_TOKENS)
print(result.finding, *result.details, lab.report("runs/bakeoff"), sep="\n")
