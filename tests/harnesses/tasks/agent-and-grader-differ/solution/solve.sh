#!/bin/bash
set -e
answer >answer
