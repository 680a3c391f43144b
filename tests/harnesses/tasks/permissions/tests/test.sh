#!/bin/bash
(
  set -ex
  su ann -c 'touch /srv/shared/new'
  [ "$(stat -c %U:%G /srv/shared/new)" = ann:team ]
  su bob -c '! ls /srv/shared'
)
echo $(($? == 0)) >/logs/verifier/reward.txt
