# mgcv's REML fits: `Rscript smooths.R FORMULA DATA.csv SPLITS.csv`, as smooths.py calls it.
# Each column of SPLITS.csv is a split, marking rows "train", "test" or "unused". Prints, split
# after split, the mean, sd and 95% interval of a new observation at each test row.

suppressMessages(library(mgcv))
args <- commandArgs(trailingOnly = TRUE)
data <- read.csv(args[2])

# Sines and cosines with a period of one.
season <- function(x, harmonics) {
  angle <- 2 * pi * outer(x, seq_len(harmonics))
  cbind(sin(angle), cos(angle))
}

predictions <- lapply(read.csv(args[3]), function(role) {
  train <- data[role == "train", ]
  fit <- gam(as.formula(args[1], env = list2env(train)), data = train, method = "REML")
  curve <- predict(fit, data[role == "test", ], se.fit = TRUE)
  sd <- sqrt(curve$se.fit^2 + fit$sig2)
  half <- qt(0.975, df.residual(fit)) * sd
  data.frame(mean = curve$fit, sd = sd, lower = curve$fit - half, upper = curve$fit + half)
})
write.csv(do.call(rbind, predictions), row.names = FALSE)
