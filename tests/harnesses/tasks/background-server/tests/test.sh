#!/bin/bash
(
  set -ex
  [ "$(curl -s 127.0.0.1) $PWD" = 'hello /' ]
)
echo $(($? == 0)) >/logs/verifier/reward.txt
