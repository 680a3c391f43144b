#!/bin/bash
(
  set -ex
  apt-get update && apt-get install -y jq
  jq -e '. == ["apple", "fig", "pear"]' /app/words.json
)
echo $(($? == 0)) >/logs/verifier/reward.txt
