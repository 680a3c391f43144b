#!/bin/bash
set -e
echo "$HF_TOKEN" >token
