#!/bin/bash
set -e
python3 -c 'import json; print(json.dumps(sorted(open("words").read().split())))' >words.json
