#!/bin/bash
grep -cx 5050 /app/sum >/logs/verifier/reward.txt || echo 0 >/logs/verifier/reward.txt
