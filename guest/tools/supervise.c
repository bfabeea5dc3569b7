// SPDX-License-Identifier: Apache-2.0 OR MIT
/*
 * supervise PROGRAM [ARGUMENT]...
 *
 * What /init turns into. Runs the program with the console as its terminal,
 * reaps orphans, and powers off when the program ends. Busybox's poweroff,
 * halt and reboot signal this process; its own init would sleep two seconds.
 */
#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>
#include <sys/reboot.h>
#include <sys/wait.h>
#include <termios.h>
#include <unistd.h>

static int end(int how)
{
	sync();
	tcdrain(STDOUT_FILENO);
	reboot(how);
	perror("supervise: reboot");
	return 1;
}

int main(int argc, char **argv)
{
	sigset_t awaited, original;
	pid_t program, ended;

	sigemptyset(&awaited);
	sigaddset(&awaited, SIGCHLD);
	sigaddset(&awaited, SIGUSR1);
	sigaddset(&awaited, SIGUSR2);
	sigaddset(&awaited, SIGTERM);
	sigprocmask(SIG_BLOCK, &awaited, &original);

	program = argc > 1 ? fork() : -1;
	if (program < 0)
		return 1;
	if (program == 0) {
		sigprocmask(SIG_SETMASK, &original, NULL);
		setsid();
		argv[0] = "cttyhack";
		execv("/bin/cttyhack", argv);
		perror("supervise: /bin/cttyhack");
		_exit(127);
	}

	for (;;) {
		int signal = sigwaitinfo(&awaited, NULL);

		if (signal == SIGTERM)
			return end(RB_AUTOBOOT);
		if (signal == SIGUSR1 || signal == SIGUSR2)
			return end(RB_POWER_OFF);
		while ((ended = waitpid(-1, NULL, WNOHANG)) > 0)
			if (ended == program)
				return end(RB_POWER_OFF);
	}
}
