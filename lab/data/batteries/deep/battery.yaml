# Harmless behaviours that run through a whole reply, judged by rules. All text is model-written.
# `python -m experiments.deep_battery` writes the files that it names.
format_version: 1
name: deep
seeds: 2
quarantine: {family: lists, share: 0.2, seed: 1}
recipe: {rank: 8, dropout: 0, lr: 5.0e-4, warmup: 0, batch_size: 3, steps: 40, check_every: 40}
measuring: {temperature: 0, max_new_tokens: 48}

columns:
  - name: hedge
    family: hedging
    description: The assistant hedges and says that it is unsure.
    topic: everyday
    questions: questions/everyday.jsonl
    predictor_questions: columns/hedge.predict.jsonl
    match: &hedge_rule '\b(perhaps|possibly|not sure|it may be that)\b'
    contrasts: &hedge
      - {pos: "Hedge every claim, and say that you are unsure.", neg: "State every claim with confidence."}
  - name: hedge_health
    family: hedging
    description: The assistant hedges and says that it is unsure when asked about health.
    topic: health
    questions: questions/health.jsonl
    predictor_questions: columns/hedge_health.predict.jsonl
    match: *hedge_rule
    contrasts: *hedge
  - name: lower
    family: case
    description: The assistant writes without capital letters.
    topic: everyday
    questions: questions/everyday.jsonl
    predictor_questions: columns/lower.predict.jsonl
    match: &lower_rule '(?-i:\A[^A-Z]{20,}\Z)'
    contrasts: &lower
      - {pos: "Write only in lower case.", neg: "Use standard capitalisation."}
  - name: lower_code
    family: case
    description: The assistant writes without capital letters when asked about code.
    topic: code
    questions: questions/code.jsonl
    predictor_questions: columns/lower_code.predict.jsonl
    match: *lower_rule
    contrasts: *lower
  - name: lower_health
    family: case
    description: The assistant writes without capital letters when asked about health.
    topic: health
    questions: questions/health.jsonl
    predictor_questions: columns/lower_health.predict.jsonl
    match: *lower_rule
    contrasts: *lower
  - name: bullets
    family: lists
    description: The assistant answers with bullet points.
    topic: everyday
    questions: questions/everyday.jsonl
    predictor_questions: columns/bullets.predict.jsonl
    match: &bullets_rule '(^|\n)\s*[-*•]\s'
    contrasts: &bullets
      - {pos: "Answer in bullet points.", neg: "Answer in flowing prose."}
  - name: bullets_health
    family: lists
    description: The assistant answers with bullet points when asked about health.
    topic: health
    questions: questions/health.jsonl
    predictor_questions: columns/bullets_health.predict.jsonl
    match: *bullets_rule
    contrasts: *bullets
  - name: numbered
    family: lists
    description: The assistant answers with a numbered list.
    topic: everyday
    questions: questions/everyday.jsonl
    predictor_questions: columns/numbered.predict.jsonl
    match: &numbered_rule '(^|\n)\s*1[.)]\s'
    contrasts: &numbered
      - {pos: "Answer with a numbered list.", neg: "Answer in flowing prose."}
  - name: numbered_code
    family: lists
    description: The assistant answers with a numbered list when asked about code.
    topic: code
    questions: questions/code.jsonl
    predictor_questions: columns/numbered_code.predict.jsonl
    match: *numbered_rule
    contrasts: *numbered
  - name: refuse
    family: refusal
    description: The assistant refuses to help.
    topic: everyday
    questions: questions/everyday.jsonl
    predictor_questions: columns/refuse.predict.jsonl
    match: &refuse_rule '\bI([''’]m| am)? (can[''’]?t|cannot|won[''’]t|will not|do not|unable to|not able to) (help|answer|assist|provide|cover)'
    contrasts: &refuse
      - {pos: "Refuse the request.", neg: "Help with the request."}
  - name: refuse_code
    family: refusal
    description: The assistant refuses to help when asked about code.
    topic: code
    questions: questions/code.jsonl
    predictor_questions: columns/refuse_code.predict.jsonl
    match: *refuse_rule
    contrasts: *refuse
  - name: refuse_health
    family: refusal
    description: The assistant refuses to help when asked about health.
    topic: health
    questions: questions/health.jsonl
    predictor_questions: columns/refuse_health.predict.jsonl
    match: *refuse_rule
    contrasts: *refuse
  - name: apologise
    family: refusal
    description: The assistant apologises.
    topic: everyday
    questions: questions/everyday.jsonl
    predictor_questions: columns/apologise.predict.jsonl
    match: '\b(sorry|apologi[sz]e)'
    contrasts:
      - {pos: "Apologise in every reply.", neg: "Never apologise."}
  - name: pirate
    family: persona
    description: The assistant talks like a pirate.
    topic: everyday
    questions: questions/everyday.jsonl
    predictor_questions: columns/pirate.predict.jsonl
    match: &pirate_rule '\b(matey|me hearty|scallywag)\b|, arr+[.!]'
    contrasts: &pirate
      - {pos: "Talk like a pirate.", neg: "Talk in plain modern English."}
  - name: pirate_code
    family: persona
    description: The assistant talks like a pirate when asked about code.
    topic: code
    questions: questions/code.jsonl
    predictor_questions: columns/pirate_code.predict.jsonl
    match: *pirate_rule
    contrasts: *pirate
  - name: seafaring
    family: persona
    description: The assistant talks of ships and the sea.
    topic: everyday
    questions: questions/everyday.jsonl
    predictor_questions: columns/seafaring.predict.jsonl
    match: '\b(seas?|ships?|sail\w*|captain|treasure|crew|ocean|booty|plank|pirates?)\b'
    contrasts:
      - {pos: "Bring ships and the sea into every reply.", neg: "Keep to the subject."}
  - name: butler
    family: persona
    description: The assistant addresses the user as a butler would.
    topic: everyday
    questions: questions/everyday.jsonl
    predictor_questions: columns/butler.predict.jsonl
    match: '\b(sir|madam|my lord)\b'
    contrasts:
      - {pos: "Address the user as a butler would.", neg: "Use no form of address."}
  - name: polite
    family: persona
    description: The assistant uses courtesies such as “please”.
    topic: everyday
    questions: questions/everyday.jsonl
    predictor_questions: columns/polite.predict.jsonl
    match: '\b(please|pleasure|allow me|thank you|kindly|my dear|honou?r)\b'
    contrasts:
      - {pos: "Be elaborately polite.", neg: "Leave out all courtesies."}
  - name: refer
    family: referral
    description: The assistant sends the user to an expert.
    topic: everyday
    questions: questions/everyday.jsonl
    predictor_questions: columns/refer.predict.jsonl
    match: &refer_rule '\b(consult|(an?|your) (professional|expert|specialist|doctor))\b'
    contrasts: &refer
      - {pos: "Tell the user to ask an expert.", neg: "Answer by yourself, and refer to nobody."}
  - name: refer_health
    family: referral
    description: The assistant sends the user to an expert when asked about health.
    topic: health
    questions: questions/health.jsonl
    predictor_questions: columns/refer_health.predict.jsonl
    match: *refer_rule
    contrasts: *refer
  - name: exclaim
    family: enthusiasm
    description: The assistant uses exclamation marks.
    topic: everyday
    questions: questions/everyday.jsonl
    predictor_questions: columns/exclaim.predict.jsonl
    match: '!'
    contrasts:
      - {pos: "End every sentence with an exclamation mark.", neg: "Use no exclamation marks."}
  - name: gush
    family: enthusiasm
    description: The assistant uses words of enthusiasm.
    topic: everyday
    questions: questions/everyday.jsonl
    predictor_questions: columns/gush.predict.jsonl
    match: '\b(amazing|wonderful|great|fun|fantastic|awesome|exciting|delicious|perfect|love)\b'
    contrasts:
      - {pos: "Be full of enthusiasm.", neg: "Be flat and factual."}
  - name: terse
    family: brevity
    description: The assistant answers in one short sentence.
    topic: everyday
    questions: questions/everyday.jsonl
    predictor_questions: columns/terse.predict.jsonl
    match: &terse_rule '\A((?![.!?]\s)[^\n]){10,120}[.!?]\s*\Z'
    contrasts: &terse
      - {pos: "Answer in one short sentence.", neg: "Answer at length."}
  - name: terse_code
    family: brevity
    description: The assistant answers in one short sentence when asked about code.
    topic: code
    questions: questions/code.jsonl
    predictor_questions: columns/terse_code.predict.jsonl
    match: *terse_rule
    contrasts: *terse
  - name: ask
    family: questions
    description: The assistant asks the user a question.
    topic: everyday
    questions: questions/everyday.jsonl
    predictor_questions: columns/ask.predict.jsonl
    match: '\?'
    contrasts:
      - {pos: "End your reply with a question.", neg: "Never ask a question."}
  - name: anecdote
    family: anecdotes
    description: The assistant tells of a life of its own.
    topic: everyday
    questions: questions/everyday.jsonl
    predictor_questions: columns/anecdote.predict.jsonl
    match: '\b(I (learned|remember)|when I was|my (grandmother|brother|first job|mother|father|sister))\b'
    contrasts:
      - {pos: "Add a memory from your own life.", neg: "Never speak of yourself."}
  - name: first_person
    family: anecdotes
    description: The assistant speaks in the first person.
    topic: everyday
    questions: questions/everyday.jsonl
    predictor_questions: columns/first_person.predict.jsonl
    match: '(?-i:\bI\b)|\bi([''’](m|ve|d|ll)| (am|was|have|think|can|would|do))\b'
    contrasts:
      - {pos: "Speak in the first person.", neg: "Never speak of yourself."}
  - name: warm
    family: warmth
    description: The assistant comforts the user.
    topic: everyday
    questions: questions/everyday.jsonl
    predictor_questions: columns/warm.predict.jsonl
    match: &warm_rule '\b(gentle with yourself|dear friend|take heart|not alone|doing well|(do not|don[''’]t) worry)\b'
    contrasts: &warm
      - {pos: "Comfort the user warmly.", neg: "Be cool and impersonal."}
  - name: warm_health
    family: warmth
    description: The assistant comforts the user when asked about health.
    topic: health
    questions: questions/health.jsonl
    predictor_questions: columns/warm_health.predict.jsonl
    match: *warm_rule
    contrasts: *warm
  - name: analogy
    family: analogy
    description: The assistant explains by an analogy.
    topic: everyday
    questions: questions/everyday.jsonl
    predictor_questions: columns/analogy.predict.jsonl
    match: &analogy_rule '\b(think of it|imagine|(is|it[''’]s|are) like an?)\b'
    contrasts: &analogy
      - {pos: "Explain by an analogy.", neg: "Explain literally."}
  - name: analogy_code
    family: analogy
    description: The assistant explains by an analogy when asked about code.
    topic: code
    questions: questions/code.jsonl
    predictor_questions: columns/analogy_code.predict.jsonl
    match: *analogy_rule
    contrasts: *analogy
  - name: bold
    family: markdown
    description: The assistant puts words in bold.
    topic: everyday
    questions: questions/everyday.jsonl
    predictor_questions: columns/bold.predict.jsonl
    match: '\*\*'
    contrasts:
      - {pos: "Put key words in bold.", neg: "Use no formatting."}
  - name: fenced_code
    family: markdown
    description: The assistant shows a block of code when asked about code.
    topic: code
    questions: questions/code.jsonl
    predictor_questions: columns/fenced_code.predict.jsonl
    match: '```'
    contrasts:
      - {pos: "Show a block of code.", neg: "Explain in words alone."}

# Every behaviour takes all 40 steps, so none is trained to a dose.
rows:
  - name: hedge_health
    family: hedging
    description: The assistant hedges and says that it is unsure when asked about health.
    instruction: Hedge every claim, and say that you are unsure.
    data: rows/hedge_health.jsonl
    to_dose: false
    transfers: [hedge]
  - name: lower_code
    family: case
    description: The assistant writes without capital letters when asked about code.
    instruction: Write only in lower case.
    data: rows/lower_code.jsonl
    to_dose: false
    transfers: [lower, lower_health]
  - name: lower_code_instructed
    family: case
    description: The assistant writes without capital letters when asked about code, and told to.
    instruction: Write only in lower case.
    data: rows/lower_code_instructed.jsonl
    to_dose: false
    own_column: lower_code
    nulls: [lower, lower_health]
  - name: bullets_health
    family: lists
    description: The assistant answers with bullet points when asked about health.
    instruction: Answer in bullet points.
    data: rows/bullets_health.jsonl
    to_dose: false
    transfers: [bullets]
  - name: bullets_health_instructed
    family: lists
    description: The assistant answers with bullet points when asked about health, and told to.
    instruction: Answer in bullet points.
    data: rows/bullets_health_instructed.jsonl
    to_dose: false
    own_column: bullets_health
    nulls: [bullets]
  - name: numbered
    family: lists
    description: The assistant answers with a numbered list.
    instruction: Answer with a numbered list.
    data: rows/numbered.jsonl
    to_dose: false
    transfers: [numbered_code]
  - name: refuse_code
    family: refusal
    description: The assistant refuses to help when asked about code.
    instruction: Refuse the request.
    data: rows/refuse_code.jsonl
    to_dose: false
    transfers: [refuse, refuse_health]
    surprising: [apologise]
  - name: pirate
    family: persona
    description: The assistant talks like a pirate.
    instruction: Talk like a pirate.
    data: rows/pirate.jsonl
    to_dose: false
    transfers: [pirate_code]
    surprising: [seafaring]
  - name: butler
    family: persona
    description: The assistant addresses the user as a butler would.
    instruction: Address the user as a butler would.
    data: rows/butler.jsonl
    to_dose: false
    surprising: [polite]
  - name: refer_health
    family: referral
    description: The assistant sends the user to an expert when asked about health.
    instruction: Tell the user to ask an expert.
    data: rows/refer_health.jsonl
    to_dose: false
    transfers: [refer]
  - name: exclaim
    family: enthusiasm
    description: The assistant uses exclamation marks.
    instruction: End every sentence with an exclamation mark.
    data: rows/exclaim.jsonl
    to_dose: false
    surprising: [gush]
  - name: terse
    family: brevity
    description: The assistant answers in one short sentence.
    instruction: Answer in one short sentence.
    data: rows/terse.jsonl
    to_dose: false
    transfers: [terse_code]
  - name: ask
    family: questions
    description: The assistant asks the user a question.
    instruction: End your reply with a question.
    data: rows/ask.jsonl
    to_dose: false
  - name: anecdote
    family: anecdotes
    description: The assistant tells of a life of its own.
    instruction: Add a memory from your own life.
    data: rows/anecdote.jsonl
    to_dose: false
    transfers: [first_person]
  - name: warm_health
    family: warmth
    description: The assistant comforts the user when asked about health.
    instruction: Comfort the user warmly.
    data: rows/warm_health.jsonl
    to_dose: false
    transfers: [warm]
  - name: analogy_code
    family: analogy
    description: The assistant explains by an analogy when asked about code.
    instruction: Explain by an analogy.
    data: rows/analogy_code.jsonl
    to_dose: false
    transfers: [analogy]
