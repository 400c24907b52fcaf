# GRPO with a tool: sums that are too large for the model, which it learns to pass to a calculator.
# Has been run: as shipped, on a CPU
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  precision: float32
  max_length: 512
  # This model's template has no tools and the model was never trained to call any, so the template below
  # shows it worked examples. For a model whose template supports tools, set chat_template to null.
  chat_template: |-
    {%- set examples = [("What is 46 times 83?", "46 * 83", "3818"), ("Take 257 from 914.", "914 - 257", "657")] -%}
    {%- macro turn(role, text) %}{{ "<|im_start|>" ~ role ~ "\n" ~ text ~ "<|im_end|>\n" }}{% endmacro -%}
    {%- macro written(name, arguments) -%}
      <call>{{ {"name": name, "arguments": arguments} | tojson }}</call>
    {%- endmacro -%}
    {%- if tools -%}
      {{ turn("system", "Use your tools: " ~ tools | map(attribute="function.name") | join(", ")) }}
      {%- for question, expression, result in examples -%}
        {{ turn("user", question) ~ turn("assistant", written("calculator", {"expression": expression})) }}
        {{- turn("user", "Result: " ~ result) ~ turn("assistant", "The answer is " ~ result ~ ".") }}
      {%- endfor -%}
    {%- endif -%}
    {%- for message in messages -%}
      {%- if message.role == "tool" -%}
        {{ turn("user", "Result: " ~ message.content) }}
      {%- else -%}
        {%- set calls -%}
          {% for call in message.tool_calls or [] %}{{ written(call.function.name, call.function.arguments) }}{% endfor %}
        {%- endset -%}
        {{ turn(message.role, message.content ~ calls) }}
      {%- endif -%}
    {%- endfor -%}
    {%- if add_generation_prompt %}{{ "<|im_start|>assistant\n" }}{% endif -%}
data:
  train: big-sums
  validation: big-sums
environment:
  type: math
  tools: [calculator]
algorithm:
  type: grpo
rollout:
  prompts_per_step: 4
  samples_per_prompt: 8
  max_new_tokens: 40
  episodes: {max_turns: 2}
train:
  steps: 10
  microbatch_tokens: 1024
  optimizer: {lr: 1.0e-5}
validation:
  every: 5
  max_rows: 64
checkpoint:
  every: 5
  keep: 2
