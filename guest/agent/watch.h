/* SPDX-License-Identifier: Apache-2.0 OR MIT */
/* Tells the host of the kernel's log, its taint and its leaks. The host does all the judging. */
#pragma once

/* Sends the log so far, and starts a thread that sends the rest as it comes. */
void start_watching(void);
/* Sends what is left of the log, and then the taint. */
void send_state(void);
/* As send_state, but first lets deferred work finish and looks for leaks. */
void check_kernel(void);
