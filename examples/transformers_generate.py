from transformers import pipeline

import itfs

itfs.register_transformers()
model = "ibm-granite/granite-3.1-1b-a400m-instruct"
chat = pipeline("text-generation", model, dtype="bfloat16", model_kwargs={"experts_implementation": "itfs"})
question = [{"role": "user", "content": "What is a mixture of experts? Answer in one sentence."}]
print(chat(question, max_new_tokens=60, do_sample=False)[0]["generated_text"][-1]["content"])
