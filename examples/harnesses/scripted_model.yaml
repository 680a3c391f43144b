# For mini-swe-agent: a model that always does the same, in place of a real one.
model:
  model_class: deterministic
  model_name: scripted
  outputs:
    - role: assistant
      content: I will make the file.
      extra: {actions: [{command: "seq 100 >numbers"}]}
    - role: assistant
      content: Done.
      extra: {actions: [{command: "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; wc -l numbers"}]}
