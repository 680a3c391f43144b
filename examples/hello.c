/* Writes a script into a new sandbox, and streams what it prints.
 *
 *     cc examples/hello.c $(pkg-config --cflags --libs sandboxer) -o hello
 */
#include <sandboxer.h>
#include <stdio.h>
#include <string.h>

static int print(void *user_data, int stream, const char *data, size_t len) {
  (void)user_data;
  return fwrite(data, 1, len, stream == 1 ? stdout : stderr) != len;
}

int main(void) {
  const char *script = "echo $((6 * 7))", *argv[] = {"sh", "hello.sh"};
  sandboxer_sandbox *sandbox = NULL;
  sandboxer_result *result = NULL;
  sandboxer_error *error = NULL;

  if (sandboxer_create("{\"ttl\": \"5m\"}", NULL, &sandbox, &error) ||
      sandboxer_write_file(sandbox, "hello.sh", script, strlen(script), NULL, &error) ||
      sandboxer_exec(sandbox, argv, 2, "{\"timeout\": 10}", NULL, 0, print, NULL, NULL, &result,
                     &error)) {
    fprintf(stderr, "%s: %s\n", sandboxer_error_code(error), sandboxer_error_message(error));
  }
  int exit_code = sandboxer_result_exit_code(result);

  sandboxer_destroy(sandbox, NULL);
  sandboxer_error_free(error);
  sandboxer_result_free(result);
  sandboxer_sandbox_free(sandbox);
  return exit_code != 0;
}
