#!/bin/bash
set -e
curl -sf store:8000/code >code
