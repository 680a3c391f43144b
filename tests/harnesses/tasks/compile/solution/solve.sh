#!/bin/bash
set -e
sed -i 's/n - 3/n - 2/' fib.c
tcc fib.c -o fib
