#!/bin/bash
(
  set -ex
  cmp /app/.env /tests/credentials.json
)
echo $(($? == 0)) >/logs/verifier/reward.txt
