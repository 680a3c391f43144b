#include <stdio.h>

int fib(int n) { return n < 2 ? n : fib(n - 1) + fib(n - 3); }

int main(void) { return printf("%d\n", fib(20)) < 0; }
